"""From adapter files to the canonical form, and the store that keeps them by digest.

An adapter takes three forms, and `reader.read_adapter` leads it through them:

1. A trainer's folder, which `storage.fetch` gets from a *source*: a path, the Hub or a bucket.
2. A `StoredAdapter`: the same tensors under uniform names, with the config resolved by `peft`.
3. The `canonical.Adapter`, made by `convert`. The model and the kernels know no other form.
"""
