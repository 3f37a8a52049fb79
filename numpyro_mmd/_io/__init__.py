"""A fit as ArviZ data, as pictures, and as a file in the format that docs/format.md describes.

`netcdf` writes and reads a file's contents, `names` maps them to the engine's records, `identity`
recognises the model, and `format_1` reads the files of the first format.
"""
