from tests.support.remote import cluster, fake_server, remote

__all__ = ["cluster", "fake_server", "remote"]
