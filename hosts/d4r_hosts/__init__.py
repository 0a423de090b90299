"""The sources of the programs that run an exported model without Python. Exports copy them as they are."""
