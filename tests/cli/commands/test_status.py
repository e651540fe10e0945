def test_spool_retry_does_nothing_for_empty_spool(server):
    assert server.run_json("spool", "retry") == [{"batches": 0, "still_set_aside": 0}]
