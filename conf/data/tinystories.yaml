# Short synthetic stories: https://huggingface.co/datasets/roneneldan/TinyStories
name: tinystories
sources:
  tinystories:
    hub: roneneldan/TinyStories
    size_bytes: 1.9B
