"""Watches a job that the `start` fixture began."""

import time

import psutil


def assert_gone(processes):
    deadline = time.monotonic() + 10
    while any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in processes):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def until_both_say(job, word):
    assert all(word in job.stdout.readline() for _ in range(2))
