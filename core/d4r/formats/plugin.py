"""The entry point that earlier installations name. Delete it after reinstalling."""

from d4r.loading.plugin import d4r_load_model, d4r_recognise_weights

__all__ = ["d4r_load_model", "d4r_recognise_weights"]
