"""ONNX's names for the settings of a Resize or a Warp, by the graph's."""

ALIGNMENTS = {"centres": "half_pixel", "starts": "asymmetric", "corners": "align_corners"}
ROUNDINGS = {"down": "floor", "up": "ceil", "half_down": "round_prefer_floor", "half_up": "round_prefer_ceil"}
MODES = {"nearest": "nearest", "bilinear": "linear", "bicubic": "cubic"}
BORDERS = {"constant": "zeros", "edge": "border", "mirror": "reflection"}
