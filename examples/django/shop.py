"""A Django shop in one file. Run it with `gunicorn --preload --workers 4 shop`."""

import os
import time

from django.conf import settings
from django.core.cache import cache
from django.core.wsgi import get_wsgi_application
from django.db import connection
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseBadRequest
from django.urls import path
from django.views.decorators.http import require_POST

import ringkeep
import ringkeep.django

NODES = os.environ.get("SHOP_NODES", "127.0.0.1:7500,127.0.0.1:7501,127.0.0.1:7502")
DATABASE = os.environ.get("SHOP_DATABASE", "shop.sqlite3")

settings.configure(
    ROOT_URLCONF=__name__,
    ALLOWED_HOSTS=["127.0.0.1", "localhost"],
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": DATABASE}},
    CACHES={"default": {"BACKEND": "ringkeep.django.RingkeepCache", "LOCATION": NODES}},
)
application = get_wsgi_application()
rk = ringkeep.connect(NODES)


def query(sql: str, *values: int) -> list[tuple[str, int, int]]:
    with connection.cursor() as cursor:
        cursor.execute(sql, values)
        return list(cursor.fetchall())


def text(body: str) -> HttpResponse:
    return HttpResponse(body, content_type="text/plain")


def show(request: HttpRequest, id: int) -> HttpResponse:
    def load() -> str | None:
        print("loading", id, flush=True)
        rows = query("SELECT name, price, stock FROM products WHERE id = %s", id)
        time.sleep(0.3)  # As if the query were slow.
        return next((f"{name}: {price}" for name, price, _ in rows), None)

    if (page := cache.get_or_set(f"product:{id}", load)) is None:
        raise Http404
    return text(page)


@require_POST
def set_price(request: HttpRequest, id: int) -> HttpResponse:
    price = request.POST.get("price", "")
    if not (price.isdecimal() and len(price) < 10):
        return HttpResponseBadRequest("price is a number of cents")
    with ringkeep.django.atomic([f"product:{id}"]):
        query("UPDATE products SET price = %s WHERE id = %s", int(price), id)
    return text("changed")


@rk.locked("stock:{id}")
def take_one(id: int, *, token: int = 0) -> bool:
    # From now on, the row refuses any earlier holder that was paused.
    claim = (
        "UPDATE products SET token = %s WHERE id = %s AND token <= %s RETURNING name, price, stock"
    )
    stock = next((row[2] for row in query(claim, token, id, token)), 0)
    sale = (
        "UPDATE products SET stock = %s WHERE id = %s AND token = %s RETURNING name, price, stock"
    )
    return stock > 0 and bool(query(sale, stock - 1, id, token))


@require_POST
def sell(request: HttpRequest, id: int) -> HttpResponse:
    return text("sold" if take_one(id) else "sold out")


urlpatterns = [
    path("products/<int:id>", show),
    path("products/<int:id>/price", set_price),
    path("products/<int:id>/sell", sell),
]

query("CREATE TABLE IF NOT EXISTS products (id INTEGER PRIMARY KEY, name, price, stock, token)")
query("INSERT OR IGNORE INTO products VALUES (1, 'Kettle', 250, 10, 0)")
# SQLite's connections must not cross a fork. Ringkeep's may.
connection.close()
