import os
import subprocess
import sys
from functools import partial

import psutil
import pytest

from fedens import RunError
from fedens.analysis.comparing.processes import Processes

PARENT = """
import os, time
from fedens.analysis.comparing.processes import Processes

def work():
    print(os.getpid(), flush=True)
    time.sleep(120)

with Processes(2) as processes:
    list(processes.results([(0, work)]))
"""


def test_every_task_is_answered_and_no_process_stays():
    with Processes(2) as processes:
        found = dict(processes.results((number, os.getpid) for number in range(9)))
    assert sorted(found) == list(range(9))
    assert not any(map(psutil.pid_exists, found.values()))


def test_a_process_that_dies_is_a_clear_error():
    with pytest.raises(RunError, match="ended abruptly"), Processes(2) as processes:
        list(processes.results([(0, partial(os._exit, 1))]))


def test_processes_end_when_their_parent_is_killed():
    with subprocess.Popen([sys.executable, "-c", PARENT], stdout=subprocess.PIPE) as parent:
        assert int(parent.stdout.readline()) != parent.pid
        parent.kill()
        parent.wait()
        # They hold the pipe open for as long as they live.
        parent.communicate(timeout=30)
