# A Llama: RMSNorm, rotary embeddings and a gated MLP. The `scale` group gives the sizes.
name: llama
architecture: llama
