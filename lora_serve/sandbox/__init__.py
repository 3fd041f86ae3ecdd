"""Child processes with caps on CPU time and memory, for work whose cost a stranger chooses.

Chat templates, adapters' tokenizers and JSON schemas are all small programs. A thread cannot be
stopped, and shares its memory and the GIL with every request. A process can be killed.

A `Job` is submitted to a `Sandbox`, waits in its `FairQueue`, and runs in a `SandboxProcess`.
`templates`, `grammars` and `tokenizers` each set up the sandboxes for one kind of work.
`content_parts` and `template_traits` are trials that run inside those of `templates`.
"""
