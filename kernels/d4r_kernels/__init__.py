"""d4r's kernels, each written once in the language of `d4r_shaders`. Private to d4r."""
