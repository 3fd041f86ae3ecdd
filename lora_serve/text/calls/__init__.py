"""Tool calls as models write them.

A `CallFormat` is a family's tags around one `Syntax`, which writes a call, reads one from a
`Scanner`, and gives its grammar. `ToolParser` finds a reply's calls, and `grammar` forces them.
"""
