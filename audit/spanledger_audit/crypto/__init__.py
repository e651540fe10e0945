"""A tenant's symmetric cryptography. Start with `secrets`, whose keys `keyed_hash` and `vault` use."""
