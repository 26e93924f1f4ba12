"""`fl-chain schema --from` drafts the columns of one site's table."""

import tomllib

from typer.testing import CliRunner

from fl_chain.cli import app


def test_a_draft_has_no_number_and_says_that_its_categories_are_one_sites(tmp_path):
    rows = [f"{30 + n * 7 % 11},{'ab'[n % 2]},{'ill' if n % 3 else 'well'}\n" for n in range(30)]
    (table := tmp_path / "site.csv").write_text("age,ward,outcome\n" + "".join(rows))
    done = CliRunner().invoke(app, ["schema", "--from", str(table), "--label", "outcome"])
    assert tomllib.loads(done.stdout)["columns"] == {
        "label": "outcome",
        "classes": ["ill", "well"],
        "numbers": ["age"],
        "categories": {"ward": ["a", "b"]},
    }
    assert "add any that only other sites have" in done.stderr
