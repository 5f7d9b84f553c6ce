"""Corpora that are already tokenized, and are read where they lie.

    formats -> listing -> checks -> corpus -> leaks -> spans

The cache holds no copy of their tokens. A chunk there is a list of `spans` of the files, which a worker gathers.
"""
