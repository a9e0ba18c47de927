"""``primkey cache``: registers its subcommands."""

import typer

from primkey.primitives.cli.problems import TAKES_PROBLEMS

from . import inspection, management, why

cache = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    help="Inspect, prune, export and import the kernel cache. No command loads kernel code.",
)
cache.command("list")(inspection.list_entries)
cache.command("show")(inspection.show_entry)
cache.command("diff")(inspection.diff_entries)
cache.command("why", context_settings=TAKES_PROBLEMS)(why.explain_misses)
cache.command("stats")(inspection.show_stats)
cache.command("verify")(inspection.verify_entries)
cache.command("prune")(management.prune_entries)
cache.command("remove")(management.remove_entries)
cache.command("clear")(management.clear_entries)
cache.command("export")(management.export_bundle)
cache.command("import")(management.import_bundle)
