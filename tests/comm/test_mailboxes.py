import resource

from vendor_layers.comm import mailboxes


def test_a_large_job_raises_the_limit_on_open_files():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, before[1]))
        mailboxes.allow_connections(8)
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] == 1024
        mailboxes.allow_connections(512)
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] >= min(2048, before[1])
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
