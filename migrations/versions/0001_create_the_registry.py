"""Create the registry."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "fs_versions",
        sa.Column("id", sa.Integer, primary_key=True),
        *_required(sa.Text, "kind", "name"),
        *_required(sa.Integer, "number"),
        *_required(sa.Text, "hash"),
        *_required(sa.JSON, "body"),
        sa.UniqueConstraint("name", "kind", "number"),
        sa.UniqueConstraint("name", "kind", "hash"),
    )
    op.create_index("ix_fs_versions_hash", "fs_versions", ["hash"])
    op.create_table(
        "fs_inputs",
        sa.Column("version_id", sa.Integer, sa.ForeignKey("fs_versions.id"), primary_key=True),
        sa.Column("input_id", sa.Integer, sa.ForeignKey("fs_versions.id"), primary_key=True),
    )
    op.create_index("ix_fs_inputs_input_id", "fs_inputs", ["input_id"])
    op.create_table(
        "fs_heads",
        sa.Column("kind", sa.Text, primary_key=True),
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("version_id", sa.Integer, sa.ForeignKey("fs_versions.id"), nullable=False),
        *_required(sa.JSON, "settings", "about", "location"),
        *_required(sa.Boolean, "archived"),
    )
    op.create_table(
        "fs_builds",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("version_id", sa.Integer, sa.ForeignKey("fs_versions.id"), nullable=False),
        *_required(sa.JSON, "manifest", "rows"),
        *_required(sa.Text, "created_at", "used_at"),
        sa.Column("mlflow_run", sa.Text),
    )
    op.create_index("ix_fs_builds_version_id", "fs_builds", ["version_id"])
    op.create_table(
        "fs_results",
        sa.Column("key", sa.Text, primary_key=True),
        sa.Column("build_id", sa.Text, sa.ForeignKey("fs_builds.id", ondelete="CASCADE"), primary_key=True),
    )
    op.create_index("ix_fs_results_build_id", "fs_results", ["build_id"])
    op.create_table(
        "fs_runs",
        sa.Column("build_id", sa.Text, primary_key=True),
        sa.Column("run_id", sa.Text, primary_key=True),
        *_required(sa.Text, "tracking", "models", "linked_at"),
        *_required(sa.Boolean, "logged"),
    )
    op.create_index("ix_fs_runs_run_id", "fs_runs", ["run_id"])
    op.create_table("fs_ingests", sa.Column("key", sa.Text, primary_key=True), *_required(sa.JSON, "value"))
    op.create_table(
        "fs_events",
        sa.Column("sequence", sa.Integer, primary_key=True, autoincrement=False),
        *_required(sa.Text, "at", "author", "action", "kind", "name"),
        *_required(sa.Integer, "version"),
        *_required(sa.Text, "hash", "message"),
        sa.Column("git_commit", sa.Text),
        *_required(sa.JSON, "details"),
        *_required(sa.Text, "chain"),
    )
    op.create_index("ix_fs_events_name", "fs_events", ["name"])


def _required(type, *names):
    return [sa.Column(name, type, nullable=False) for name in names]
