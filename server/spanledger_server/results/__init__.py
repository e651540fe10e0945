"""Result rows that operations share with the console, the SIEM feed and the lifecycle services.

`audit` has log entries, `evidence` has runs, effects and findings, and `lifecycle` has receipts and statuses.
A row that only one operation uses is defined next to that operation.
"""
