from upturn.core.meter import Meter
from upturn.core.progress import Pace


def test_stored_samples_at_the_start_do_not_shorten_the_time_left():
    meter = Meter()
    pace = Pace(1000, meter)
    meter.count(free=899)
    assert pace.status(1) == (899, "0 tokens, time left not known yet")
    meter.count(tokens=100, work=1)
    pace.status(50)
    meter.count(tokens=1000, work=10)
    assert pace.status(60) == (910, "100.0 tokens/s, 0:01:30 left")


def test_samples_that_turn_out_not_to_be_needed_do():
    meter = Meter()
    meter.count(tokens=5000, work=50, free=50)  # an earlier stage's
    pace = Pace(1001, meter)
    meter.count(tokens=100, work=1)
    pace.status(0)
    meter.count(tokens=1000, work=10, free=90)
    assert pace.status(10) == (101, "100.0 tokens/s, 0:01:30 left")
    meter.count(free=900)
    assert pace.status(11) == (1001, "still encoding and grading")


def test_the_time_for_a_whole_allowance_is_given_as_a_bound():
    meter = Meter()
    pace = Pace(8, meter, at_most=True)
    meter.count(tokens=100, work=1)
    pace.status(0)
    meter.count(tokens=100, work=1)
    assert pace.status(10) == (2, "10.0 tokens/s, at most 0:01:00 left")


def test_the_time_left_follows_the_pace_of_the_last_slow_traces():
    meter = Meter()
    pace = Pace(1100, meter)
    for second in range(1300):
        meter.count(tokens=1, work=1 if second < 1000 else 0.1)
        text = pace.status(second)[1]
    assert text.endswith("0:11:40 left")
