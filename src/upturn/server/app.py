"""The routes, and what guards them."""

import asyncio
import secrets
from collections.abc import Collection
from functools import partial

import prometheus_client
from aiohttp import web
from aiohttp.typedefs import Handler

from upturn.core.files import Json
from upturn.engines.servers.discovery import is_named
from upturn.server import page
from upturn.server.apis.chat import ChatReply
from upturn.server.apis.messages import MessagesReply
from upturn.server.apis.reply import Reply
from upturn.server.apis.responses import ResponsesReply
from upturn.server.errors import ApiError, as_api_error
from upturn.server.relay.upstream import ALIAS
from upturn.server.service import MAX_BODY_BYTES, Service, read_body

_APIS: dict[str, type[Reply]] = {
    api.route: api for api in (ChatReply, ResponsesReply, MessagesReply)
}
_OPEN = ("/", "/health")


def create_app(
    service: Service, api_key: str | None, hosts: Collection[str] | None
) -> web.Application:
    """`hosts` are the only names under which it answers, if given."""

    @web.middleware
    async def guarded(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            _check(request, api_key, hosts)
            return await handler(request)
        except web.HTTPException as error:
            told = ApiError(error.status, "unknown_route", error.reason)
        except ConnectionError:
            return web.Response(status=499)
        except Exception as error:
            told = as_api_error(error)
        return web.json_response(
            _APIS.get(request.path, Reply).error_body(told), status=told.status
        )

    async def home(_: web.Request) -> web.Response:
        return web.Response(text=page.render(service, bool(api_key)), content_type="text/html")

    async def health(_: web.Request) -> web.Response:
        return web.json_response({"status": "ok", "in_flight": service.in_flight})

    async def metrics(_: web.Request) -> web.Response:
        text = prometheus_client.generate_latest(service.metrics.registry)
        return web.Response(
            body=text, headers={"Content-Type": prometheus_client.CONTENT_TYPE_LATEST}
        )

    async def holdout(request: web.Request) -> web.Response:
        """That of the model in the query, or else of the busiest."""
        summaries = service.summaries()
        busiest = max(summaries, key=lambda name: summaries[name]["requests"], default=None)
        name = request.query.get("model", busiest)
        if name and name not in summaries:
            raise ApiError(404, "model_not_found", "That model has had no request.", "model")
        own = (
            summaries[name] if name else service.ledgers.unlisted().summary(service.policy.holdout)
        )
        return web.json_response({**own, "models": list(summaries)})

    async def formulas(request: web.Request) -> web.Response:
        _check_json(request)
        body = await read_body(request, MAX_BODY_BYTES)
        return web.json_response(await asyncio.to_thread(page.formulas, body))

    async def listings() -> list[Json]:
        theirs, own = [], service.own
        if service.relay:
            await service.relay.upstream.list_again()
            upstream = service.relay.upstream
            theirs = [each for each in upstream.listings if not (own and each is upstream.default)]
        ours = (
            [{"id": own.model, "object": "model", "created": 0, "owned_by": "upturn"}]
            if own
            else []
        )
        return ours + theirs

    async def all_models(_: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": await listings()})

    async def one_model(request: web.Request) -> web.Response:
        name, found = request.match_info["name"], await listings()
        listing = next((each for each in found if is_named(each, name)), None)
        if not listing and service.own and (name == ALIAS or not service.relay):
            listing = found[0]
        elif not listing and service.relay:
            _, listing = await service.relay.upstream.resolve(name)
        if not listing:
            raise ApiError(404, "model_not_found", "There is no such model.", "model")
        return web.json_response(listing)

    async def chat(api: type[Reply], request: web.Request) -> web.StreamResponse:
        _check_json(request)
        return await service.answer(request, api)

    async def other_route(request: web.Request) -> web.StreamResponse:
        if not service.relay:
            raise ApiError(404, "unknown_route", "This route needs an upstream server.")
        # A page on another site can post a form here unasked.
        if request.headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin"):
            raise ApiError(403, "invalid_request", "Other sites' pages may not use this server.")
        return await service.answer(request, None)

    app = web.Application(middlewares=[guarded])
    pages = {"/": home, "/health": health, "/metrics": metrics, "/holdout": holdout}
    pages |= {"/v1/models": all_models, "/v1/models/{name:.+}": one_model}
    app.add_routes([web.get(path, handler) for path, handler in pages.items()])
    app.add_routes([web.post(path, partial(chat, api)) for path, api in _APIS.items()])
    app.add_routes([web.post("/formulas", formulas), web.route("*", "/v1/{_:.*}", other_route)])
    return app


def _check(request: web.Request, api_key: str | None, hosts: Collection[str] | None) -> None:
    name = request.host if request.host.endswith("]") else request.host.rpartition(":")[0]
    if hosts and (name or request.host).strip("[]") not in hosts:
        raise ApiError(400, "invalid_request", "This server answers only under a loopback name.")
    if api_key and request.path not in _OPEN:
        bearer = request.headers.get("Authorization", "").removeprefix("Bearer ")
        given = (
            key.encode(errors="replace") for key in (bearer, request.headers.get("X-Api-Key", ""))
        )
        if not any(secrets.compare_digest(key, api_key.encode()) for key in given):
            raise ApiError(401, "invalid_api_key", "The API key is missing or wrong.")


def _check_json(request: web.Request) -> None:
    # A page on another site can post a form here unasked, but cannot post JSON.
    if request.content_type != "application/json":
        raise ApiError(415, "invalid_request", "Send the body as application/json.")
