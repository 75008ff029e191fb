"""The operator's commands for personal tokens.

They ask a service only if one is named. Otherwise they work on the database, which needs no token.
"""

import json
from typing import TYPE_CHECKING, Annotated

import typer

from nstar.errors import InputError
from nstar_cli.options import AsJson, Url, settings_with
from nstar_cli.output import say

if TYPE_CHECKING:
    from nstar.client import Client
    from nstar_services.store import Store

Name = Annotated[str, typer.Argument(help="The person. `operator` has the operator's rights.")]

app = typer.Typer(help="Give each person a token of their own.", no_args_is_help=True)


def _store() -> "Store":
    from nstar_services.store import Store

    store = Store.open(settings_with())
    say(f"Database: {store.database.name}")
    return store


def _keeper(url: str | None) -> "Client | Store":
    if address := url or settings_with().url:
        from nstar.client import Client

        return Client(address)
    return _store()


@app.command()
def add(name: Name, as_json: AsJson = False, url: Url = None) -> None:
    """Make a person's token, and print it this once."""
    from nstar.status import OPERATOR

    with _keeper(url) as keeper:
        first = not keeper.tokens()
        made = keeper.add_token(name)
    print(made.model_dump_json(indent=2) if as_json else made.token, flush=True)
    say(f"This is {made.name}'s NSTAR_TOKEN. Only its hash is kept, so it cannot be shown again.")
    if first:
        say("From now on every request needs a token, even from this machine.")
        if made.name != OPERATOR and not settings_with().token:
            say("If the service has no NSTAR_TOKEN, make your own: nstar token add operator")


@app.command("list")
def list_(as_json: AsJson = False, url: Url = None) -> None:
    """List everyone who has a token, or has had one."""
    from nstar.report.text import console, people_view

    with _keeper(url) as keeper:
        people = keeper.tokens()
    if as_json:
        print(json.dumps([person.model_dump(mode="json") for person in people], indent=2))
    else:
        console().print(people_view(people))


@app.command()
def revoke(name: Name, url: Url = None) -> None:
    """End a person's token at once. Their sweeps go on, and stay theirs."""
    with _keeper(url) as keeper:
        name = keeper.revoke_token(name).name
    say(f"{name}'s token is revoked. For their sweeps: nstar list --owner {name}")


@app.command()
def clear() -> None:
    """Forget all personal tokens. A service with no NSTAR_TOKEN is then open to its machine."""
    if address := settings_with().url:
        raise InputError(f"This works on the database, not on {address}: unset NSTAR_URL.")
    with _store() as store:
        say(f"Tokens forgotten: {store.clear_tokens():,}.")
