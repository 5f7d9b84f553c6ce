# For scale=tiny on a CPU, where no published rule holds. docs/methods.md compares it with what `isoflop tune` finds.
name: tiny
lr: {scale: 0.16, width: -1}
batch_size: {scale: 0.3788, params: 0.703}
warmup_tokens: {scale: 1, params: 1}
beta2: {half_life_tokens: 7e6, low: 0.95, high: 0.99}
schedule: wsd
precision: fp32
