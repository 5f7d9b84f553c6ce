# Qwen3, which is a Llama with QK-norm. The `scale` group gives the sizes.
name: qwen3
architecture: qwen3
