"""Child processes with caps on CPU time and memory, for work whose cost a stranger chooses.

Chat templates, adapters' tokenizers and JSON schemas are all small programs. A thread cannot be stopped, and
shares its memory and the GIL with every request. A process can be killed.
"""
