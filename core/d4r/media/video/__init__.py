"""Video files, through PyAV. Times are in the video stream's own ticks unless they are called seconds."""
