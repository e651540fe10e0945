"""The entry format and the rules that the writer and the verifier share. Nothing here uses SQLite.

Start with `leaves` for the bytes of an entry, `controls` for the entries that administer a log, and
`log_state` for the state that results from replaying them.
"""
