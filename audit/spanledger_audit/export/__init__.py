"""The two portable formats: an export (`directory`) and a proof file (`proofs`).

`spanledger_audit.exporter` writes exports. It is outside this package because it needs the verifier.
"""
