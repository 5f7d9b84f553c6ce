# The source of this Python's standard library without its tests and codecs: 8.4 to 10.7 MB on 3.11 to 3.13.
name: stdlib
sources:
  stdlib:
    python: stdlib
tokenizer: bytes
held_out_bytes: 100000
