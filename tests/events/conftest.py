import pytest

from tests.events.engines import Local, OnSpark
from tests.events.reference import ZONE


@pytest.fixture(params=["local", pytest.param("spark", marks=pytest.mark.cluster)])
def engine(request):
    if request.param == "local":
        yield Local()
        return
    spark = request.getfixturevalue("spark")
    spark.conf.set("spark.sql.session.timeZone", ZONE)
    yield OnSpark(spark)
    spark.conf.set("spark.sql.session.timeZone", "UTC")
