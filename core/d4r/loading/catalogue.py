"""Well-known models with free licences, at their makers' own addresses."""

from typing import NamedTuple


class Entry(NamedTuple):
    name: str
    scale: int
    suits: str
    maker: str
    licence: str
    url: str
    sha256: str


_REAL_ESRGAN = "https://github.com/xinntao/Real-ESRGAN/releases/download"
_HOFMANN = "https://github.com/Phhofm/models/releases/download"
_BY_WANG, _BY_HOFMANN = ("Xintao Wang", "BSD-3-Clause"), ("Philip Hofmann", "CC-BY-4.0")

_ENTRIES = (
    Entry(
        "realesrgan-x4plus", 4, "photographs, with any common damage", *_BY_WANG,
        f"{_REAL_ESRGAN}/v0.1.0/RealESRGAN_x4plus.pth",
        "4fa0d38905f75ac06eb49a7951b426670021be3018265fd191d2125df9d682f1",
    ),
    Entry(
        "realesrgan-x2plus", 2, "the same, doubled", *_BY_WANG,
        f"{_REAL_ESRGAN}/v0.2.1/RealESRGAN_x2plus.pth",
        "49fafd45f8fd7aa8d31ab2a22d14d91b536c34494a5cfe31eb5d89c2fa266abb",
    ),
    Entry(
        "realesrgan-x4plus-anime", 4, "drawings and anime stills", *_BY_WANG,
        f"{_REAL_ESRGAN}/v0.2.2.4/RealESRGAN_x4plus_anime_6B.pth",
        "f872d837d3c90ed2e05227bed711af5671a6fd1c9f7d7e91c911a61f155e99da",
    ),
    Entry(
        "realesr-animevideov3", 4, "animated video; very fast", *_BY_WANG,
        f"{_REAL_ESRGAN}/v0.2.5.0/realesr-animevideov3.pth",
        "b8a8376811077954d82ca3fcf476f1ac3da3e8a68a4f4d71363008000a18b75d",
    ),
    Entry(
        "realesr-general-x4v3", 4, "photographs and filmed video; fast", *_BY_WANG,
        f"{_REAL_ESRGAN}/v0.2.5.0/realesr-general-x4v3.pth",
        "8dc7edb9ac80ccdc30c3a5dca6616509367f05fbc184ad95b731f05bece96292",
    ),
    Entry(
        "swinir-real-x4", 4, "damaged photographs; a transformer", "Jingyun Liang", "Apache-2.0",
        "https://github.com/JingyunLiang/SwinIR/releases/download/v0.0/"
        "003_realSR_BSRGAN_DFO_s64w8_SwinIR-M_x4_GAN.pth",
        "b9afb61e65e04eb7f8aba5095d070bbe9af28df76acd0c9405aeb33b814bcfc6",
    ),
    Entry(
        "nomos-web-photo-x4", 4, "photographs from the web", *_BY_HOFMANN,
        f"{_HOFMANN}/4xNomosWebPhoto_RealPLKSR/4xNomosWebPhoto_RealPLKSR.pth",
        "a9db66c9b674c6a5025b6ef3bee71a57c33b8605d8a2de0980470f89002efbbe",
    ),
    Entry(
        "real-web-photo-dat2-x4", 4, "the same, by a large transformer", *_BY_HOFMANN,
        f"{_HOFMANN}/4xRealWebPhoto_v4_dat2/4xRealWebPhoto_v4_dat2.pth",
        "9b82f8f60826e59b9d2e56a6e6ad9a842b84d57a9ec5ed7377bf120032b2c4c9",
    ),
    Entry(
        "dejpg", 1, "removes JPEG's artefacts, down to quality 40", *_BY_HOFMANN,
        f"{_HOFMANN}/1xDeJPG_realplksr_otf/1xDeJPG_realplksr_otf.pth",
        "3bf4959fbd4b39b8877e73ea97a54d4280755371fe4bd64a2836c707d7fd485b",
    ),
    Entry(
        "drunet", 1, "removes noise, of the level --set noise=15", "Kai Zhang", "MIT",
        "https://github.com/cszn/KAIR/releases/download/v1.0/drunet_color.pth",
        "479abe3c5327dfd10ff54a80ec7d4098ca80752a5c9492cdff31cee430bec4b4",
    ),
)  # fmt: skip
MODELS = {each.name: each for each in _ENTRIES}


def find(name: str) -> Entry | None:
    """Makers spell their names with capitals and underscores too."""
    return MODELS.get(name.lower().replace("_", "-"))
