# English web text: https://huggingface.co/datasets/allenai/c4
name: c4
sources:
  c4:
    hub: allenai/c4
    subset: en
    size_bytes: 750B
