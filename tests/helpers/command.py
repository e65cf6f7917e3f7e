"""A fixture that runs `manage.py durable` in this process."""

import json
import shlex

import pytest
from django.core.management import call_command


@pytest.fixture
def run_it(durable, capsys):
    def call(line):
        call_command("durable", *shlex.split(line))
        output = capsys.readouterr().out
        return json.loads(output) if "--json" in line else output

    return call
