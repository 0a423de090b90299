"""Pictures in files. The libraries behind this are imported only when it is used."""
