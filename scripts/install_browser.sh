#!/bin/sh
# Makes FOLDER/run start Chromium. If there is none on the path, Debian's is unpacked there, without root.
set -eu
mkdir -p "$1"
cd "$1"
if found=$(command -v chromium || command -v google-chrome); then
    ln -sf "$found" run
    exit
fi
if ! command -v apt-get >/dev/null; then
    echo "The tests need Chromium: install it, so that \`chromium\` or \`google-chrome\` is on the path." >&2
    exit 1
fi
mkdir -p apt/lists/partial apt/archives/partial
apt() {
    apt-get -qq -o Dir::State::Lists="$PWD/apt/lists" -o Dir::Cache="$PWD/apt" -o Debug::NoLocking=1 \
        -o APT::Sandbox::User="$(id -un)" "$@"
}
apt update
apt install --yes --download-only --no-install-recommends chromium
for package in apt/archives/*.deb; do
    dpkg --extract "$package" .
done
rm -r apt
cat >run <<'END'
#!/bin/sh
root=$(dirname "$0")
libraries=$root/usr/lib/$(uname -m)-linux-gnu
LD_LIBRARY_PATH=$libraries:$libraries/pulseaudio exec "$root/usr/lib/chromium/chromium" "$@"
END
chmod +x run
