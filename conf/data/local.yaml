# Your own corpus: isoflop run data=local data.files=corpus/, or data.tokens=shards/ with its data.tokenizer
name: local
