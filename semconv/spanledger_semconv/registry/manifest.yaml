name: spanledger
description: Audit events of AI agents.
# Identifies this version of the registry. Weaver does not fetch the URL.
schema_url: https://spanledger.example/schemas/0.1.0
