"""The routes, and what guards them."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any

import jinja2
import prometheus_client
import pydantic
from fastapi import Depends, FastAPI, Request
from fastapi.responses import HTMLResponse, JSONResponse, Response, StreamingResponse
from starlette.background import BackgroundTask
from starlette.exceptions import HTTPException
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import ClientDisconnect

from upturn.corrector import Corrector
from upturn.errors import InputError
from upturn.server.completion import Completion, as_api_error
from upturn.server.metrics import Metrics
from upturn.server.wire import ApiError, ChatRequest

MAX_BODY_BYTES = 2 * 2**20
RETRY_AFTER_SECONDS = 2

_PAGES = jinja2.Environment(
    loader=jinja2.ChoiceLoader(
        [jinja2.PackageLoader(f"upturn.{p}", "assets") for p in ("server", "report")]
    ),
    autoescape=True,
)


def create_app(
    corrector: Corrector,
    api_key: str | None = None,
    max_in_flight: int = 128,
    hosts: Sequence[str] = ("*",),
) -> FastAPI:
    """`max_in_flight` bounds the choices that are running or queued. `hosts` are allowed names."""
    threads, metrics = ThreadPoolExecutor(max_in_flight), Metrics()
    model, in_flight = corrector.models.reasoner.checkpoint.name, 0

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await asyncio.to_thread(threads.shutdown)

    async def authorized(request: Request) -> None:
        given = request.headers.get("authorization", "").encode()
        if api_key and not secrets.compare_digest(given, f"Bearer {api_key}".encode()):
            raise ApiError(401, "invalid_api_key", "The API key is missing or wrong.")

    def change_in_flight(by: int) -> None:
        nonlocal in_flight
        in_flight += by
        metrics.in_flight.set(in_flight)

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=hosts)
    guarded = [Depends(authorized)]

    @app.exception_handler(ApiError)
    async def refuse(_: Request, error: ApiError) -> Response:
        headers = {"Retry-After": str(RETRY_AFTER_SECONDS)} if error.status == 429 else None
        return JSONResponse(error.body, error.status, headers)

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        return await refuse(request, ApiError(error.status_code, "unknown_route", error.detail))

    @app.get("/", response_class=HTMLResponse)
    async def page() -> str:
        values = {
            "model": model,
            "threshold": corrector.models.recipe.threshold,
            "locked": bool(api_key),
        }
        return _PAGES.get_template("page.html").render(values)

    @app.get("/health")
    async def health() -> dict[str, Any]:
        return {"status": "ok", "in_flight": in_flight}

    @app.get("/metrics", dependencies=guarded)
    async def measurements() -> Response:
        text = prometheus_client.generate_latest(metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    @app.get("/v1/models", dependencies=guarded)
    async def models() -> dict[str, Any]:
        return {
            "object": "list",
            "data": [{"id": model, "object": "model", "created": 0, "owned_by": "upturn"}],
        }

    async def admit(request: Request) -> Completion:
        body = await _parse(request)
        if body.n > max_in_flight:
            raise ApiError(400, "invalid_request", f"n is at most {max_in_flight} here.", "n")
        if in_flight + body.n > max_in_flight:
            raise ApiError(429, "overloaded", "Too many requests are in flight. Try again shortly.")
        change_in_flight(body.n)
        try:
            completion = await asyncio.to_thread(
                Completion, corrector, body, asyncio.get_running_loop()
            )
        except BaseException as error:
            change_in_flight(-body.n)
            raise as_api_error(error) if isinstance(error, InputError) else error from None
        completion.start(threads, lambda: change_in_flight(-1))
        return completion

    @app.post("/v1/chat/completions", dependencies=guarded)
    async def complete(request: Request) -> Response:
        started = time.perf_counter()
        try:
            completion = await admit(request)
        except ApiError as error:
            metrics.requests.labels(error.status).inc()
            raise

        def end() -> None:
            completion.abandon()
            metrics.observe(completion, time.perf_counter() - started)

        if completion.request.stream:
            # The task runs when the stream ends, and also when its client goes away.
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(
                completion.stream(), 200, headers, "text/event-stream", BackgroundTask(end)
            )
        # The body has been read, so all that can still be received is the client's leaving.
        reply, left = (
            asyncio.create_task(completion.reply()),
            asyncio.ensure_future(request.receive()),
        )
        try:
            await asyncio.wait([reply, left], return_when=asyncio.FIRST_COMPLETED)
            return JSONResponse(reply.result()) if reply.done() else Response(status_code=499)
        finally:
            reply.cancel()
            left.cancel()
            end()

    return app


async def _parse(request: Request) -> ChatRequest:
    # A page on another site can post a form here unasked, but cannot post JSON.
    if not request.headers.get("content-type", "").startswith("application/json"):
        raise ApiError(415, "invalid_request", "Send the body as application/json.")
    body = bytearray()
    try:
        async for part in request.stream():
            body += part
            if len(body) > MAX_BODY_BYTES:
                raise ApiError(
                    413, "body_too_large", f"A body may have up to {MAX_BODY_BYTES} bytes."
                )
        return ChatRequest.model_validate_json(body)
    except ClientDisconnect:
        raise ApiError(499, "client_left", "The client left.") from None
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        param = ".".join(map(str, problem["loc"])) or None
        message = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "extra_forbidden":
            message = "this field is not supported"
        raise ApiError(400, "invalid_request", f"{param or 'request'}: {message}", param) from None
