"""What d4r knows of devices: the contract with backends, the choice of one, and the cache of kernels."""
