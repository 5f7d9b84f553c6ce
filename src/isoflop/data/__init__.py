"""From documents to batches.

    sources/ and readers/ -> shards -> holdout, decontamination -> tokenizer -> store -> batches

`pipeline` runs the first steps and pins them in a `manifest`. `prepare` then fills the store as far as a run reads it.
A corpus that is already tokenized takes the place of the first steps through `token_files/`.
"""
