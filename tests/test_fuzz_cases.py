"""The fuzzer's targets work, and the kept cases are refused."""

import pytest

from fuzz_targets import CASES, TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_sound_files_are_read_and_kept_cases_raise_only_our_errors(name, tmp_path):
    target = TARGETS[name](tmp_path / "files")
    target.read(target.paths[-1])
    for case in sorted(CASES.glob(f"{name}-*")):
        target(case.read_bytes())
    assert target.seeds()
