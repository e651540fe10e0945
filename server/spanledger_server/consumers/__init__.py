"""The log consumer, which derives summaries and findings from each tenant's log. Start at log_consumer.py.

`summaries` and `findings` run in the process that holds the write lock, and decide which steps are due.
`steps` reads and joins the records for both. A server runs the steps in the child process of `worker`.
"""
