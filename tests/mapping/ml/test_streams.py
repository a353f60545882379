"""With torch installed, a stream is one of torch's datasets too, and keeps its epoch in a shared tensor."""

from tests.mapping.test_streams import (  # noqa: F401
    files,
    small_segments,
    test_a_dict_of_streams_opens_from_its_folder,
    test_a_shuffled_stream_is_read_again_and_loses_no_row,
    test_a_stopped_stream_resumes_from_its_own_state,
    test_load_begins_where_the_stream_stands,
)
