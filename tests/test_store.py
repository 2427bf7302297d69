"""The schema, its migrations, and workspaces that are not what they should be."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy.exc import IntegrityError

import harness
from harness import HarnessError
from harness.store import migrations, schema, workspace
from harness.store.ledger import Ledger
from harness.store.workspace import Workspace

DATABASE = Path("harness-results/results.db")


def execute(statement, file=DATABASE):
    with closing(sqlite3.connect(file)) as connection, connection:
        return connection.execute(statement).fetchall()


def test_the_migrations_build_the_schema():
    assert ScriptDirectory.from_config(migrations.configuration()).get_current_head() == schema.REVISION
    with Workspace("100% odd?name#", create=True).connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []


def test_foreign_keys_are_enforced():
    with pytest.raises(IntegrityError):
        Ledger(Workspace(create=True)).record(schema.requests, [{"cell_id": 1, "run_id": 1}])


@pytest.mark.parametrize("last_line", ["pass", "raise OverflowError"])
def test_a_migration_is_backed_up_whole_or_undone_and_cascades_nothing(run, tmp_path, monkeypatch, last_line):
    run()
    scripts = shutil.copytree(Path(migrations.__file__).parent, tmp_path / "migrations")
    (scripts / "versions" / "next.py").write_text(f"""
import sqlalchemy as sa
from alembic import op
revision, down_revision = "next", "{schema.REVISION}"
def upgrade():
    with op.batch_alter_table("examples", recreate="always") as table:
        table.add_column(sa.Column("novelty", sa.Float))
    {last_line}
""")
    monkeypatch.setattr(migrations, "__file__", str(scripts / "__init__.py"))
    monkeypatch.setattr(workspace, "REVISION", "next")
    if last_line == "pass":
        assert harness.report()["flipped"].tolist() == [12]
    else:
        with pytest.raises(OverflowError):
            harness.report()
    columns = [column[1] for column in execute("PRAGMA table_info(examples)")]
    assert ("novelty" in columns) == (last_line == "pass")
    (backup,) = DATABASE.parent.glob("*.backup")
    assert (
        execute("SELECT count(*) FROM predictions")
        == execute("SELECT count(*) FROM predictions", backup)
        == [(24,)]
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: execute("UPDATE alembic_version SET version_num = '9999'"), "newer release"),
        (lambda: execute("DROP TABLE alembic_version"), "another program's database"),
        (lambda: DATABASE.write_text("not a database " * 100), "cannot be used"),
    ],
)
def test_a_database_that_cannot_be_opened_is_left_alone(run, damage, message):
    run()
    damage()
    before = DATABASE.read_bytes()
    for command in (run, harness.report):
        with pytest.raises(HarnessError, match=message):
            command()
    assert DATABASE.read_bytes() == before


def test_a_damaged_image_is_never_judged(run):
    run()
    ((image,),) = execute("SELECT image FROM examples WHERE ssim IS NOT NULL LIMIT 1")
    Workspace().image_path(image).write_bytes(b"")
    with pytest.raises(HarnessError, match="missing or damaged"):
        run(victims="conv")


def test_reading_creates_no_workspace(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("HARNESS_WORKSPACE", "elsewhere")
    status, _, err = cli("report")
    assert (status, list(tmp_path.iterdir())) == (2, [])
    assert "no results in elsewhere" in err
