# For 5M parameters and up. The rules depend on N alone, so the runs of one size share a trunk.
# The learning rate is that of OLMo-core's model ladder, and the batch is half the rule of Porian et al. (2024).
name: olmo
lr: {scale: 0.00235, at_params: 108e6, params: -0.3333}
batch_size: {scale: 0.3788, params: 0.703}
warmup_tokens: {scale: 1, params: 1}  # N tokens, as Porian et al.
beta2: {half_life_tokens: 7e6, low: 0.95, high: 0.99}  # 0.99 up to a batch of 100K tokens, 0.95 from 520K
schedule: wsd
precision: bf16
