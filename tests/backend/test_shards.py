"""Rows spread over devices and processes give one device's answers. The checks are in on_shards.py."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest


def run(part, processes):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [sys.executable, Path(__file__).with_name("on_shards.py"), part, str(processes)]
    running = [
        subprocess.Popen([*command, str(number), str(port)], stdout=subprocess.PIPE, text=True)
        for number in range(processes)
    ]
    try:
        for process in running:
            assert process.communicate(timeout=600)[0].endswith("agreed\n") and process.returncode == 0
    finally:
        for process in running:
            process.kill()


def test_four_devices_agree_with_one():
    run("alo,explicit", 1)


@pytest.mark.thorough
@pytest.mark.parametrize("processes", [1, 2])
def test_rows_are_spread_over_the_mesh_that_is_set(processes):
    run("inside_a_mesh", processes)


@pytest.mark.thorough
def test_x_never_crosses_devices():
    run("traffic", 1)


@pytest.mark.thorough
def test_refits_on_four_devices_agree_with_one():
    run("refits,standardized", 1)


@pytest.mark.thorough
def test_two_processes_agree_with_one_device():
    run("alo,paths,tuning", 2)
