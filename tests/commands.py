"""The command line, in this process."""

from typer.testing import CliRunner

from fl_chain.cli import app


def command(*arguments):
    done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return done.exit_code, done.stdout


def settings(**values):
    return [f"--set={key.replace('__', '.')}={value}" for key, value in values.items()]
