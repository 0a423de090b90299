"""From each library's idea of a picture to ours."""
