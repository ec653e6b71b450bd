"""The tests that depend on the kernel or the processor, run on each machine by an ordinary user."""

import shlex

import pytest

from machines.guest import AS_USER, MACHINES, MAX_BOOT_S, Guest

#: A group is one boot, and must end well within its ten minutes. A line is a file or a test.
GROUPS = {
    "trees": [
        "core/test_stopping.py",
        "core/test_stop_signals.py::test_children_get_the_signal_once_their_parent_has_gone",
        "core/test_stop_signals.py::test_an_idle_shell_on_a_terminal_is_hung_up_on",
        "core/test_leftovers.py::test_a_reader_that_outlives_its_shell_writes_its_whole_file",
        "core/test_leftovers.py::test_kept_leftovers_are_a_run_like_any_other",
    ],
    "limits": [
        "core/test_limits.py",
        "core/test_interactive.py::test_a_memory_runaway_ends_only_that_run",
        "core/test_interactive.py::test_reserved_and_shared_memory_do_not_count_against_the_limit",
        "core/test_interactive.py::test_cpu_time_adds_up_over_the_whole_tree",
        "core/test_interactive.py::test_no_network_forbids_ip_and_only_for_that_run",
    ],
    "terminals-and-ports": [
        "core/test_interactive.py::test_ctrl_c_interrupts",
        "core/test_interactive.py::test_end_of_file_reaches_a_terminal_in_the_middle_of_a_line",
        "core/test_interactive.py::test_a_terminal_has_a_size_that_can_change",
        "core/test_interactive.py::test_a_terminal_answers_the_queries_that_programs_block_on",
        "core/test_interactive.py::test_a_wait_for_a_port_counts_only_the_runs_own_tree",
        "services/test_checks.py::test_a_port_that_is_held_is_a_conflict_that_names_the_holder",
        "services/test_checks.py::test_all_checks_must_hold",
        "services/test_checks.py::test_a_stranger_on_the_port_is_not_readiness",
        "services/test_checks.py::test_a_ready_service_makes_no_wake_ups",
    ],
    "batches-and-stacks": [
        "core/test_batches.py::test_each_task_has_its_own_result_and_output",
        "core/test_batches.py::test_a_stop_keeps_results_and_partial_output_and_starts_nothing",
        "core/test_batches.py::test_the_callers_death",
        "core/test_batches.py::test_a_killed_runner_loses_one_task",
        "core/test_batches.py::test_stopping_single_tasks_in_a_stream_of_quick_ones_reaches_only_those",
        "stacks/test_up.py::test_services_start_after_what_they_depend_on_and_with_takes_them_down",
        "stacks/test_up.py::test_a_second_up_renews_only_what_has_changed_or_ended",
    ],
    "broker": [
        "sandbox/test_broker.py::test_each_call_does_what_the_kernel_does[99]",
        "sandbox/test_broker.py::test_a_protected_name_cannot_be_made_in_any_way[99]",
        "sandbox/test_broker.py::test_its_own_terminals_open_and_another_does_not[99]",
        "sandbox/test_broker.py::test_a_process_that_outlives_its_broker_can_write_nothing",
        "sandbox/test_broker.py::test_kept_leftovers_keep_their_broker",
        "sandbox/test_broker.py::test_shared_memory_and_semaphores_work",
        "sandbox/test_git.py::test_daily_work_is_refused_nothing[99]",
        "sandbox/test_git.py::test_nothing_that_git_obeys_can_be_changed",
    ],
    "sandbox": [
        # Linux 6.1 has Landlock 2, and skips the last. Linux 6.12 has Landlock 6.
        "sandbox/test_levels.py::test_what_is_refused_and_that_the_next_run_is_free[1-ordinary]",
        "sandbox/test_levels.py::test_what_is_refused_and_that_the_next_run_is_free[2-ordinary]",
        "sandbox/test_levels.py::test_what_is_refused_and_that_the_next_run_is_free[6-ordinary]",
        "sandbox/test_work.py::test_probes_stop_commands_and_later_attempts_are_confined",
        "sandbox/test_work.py::test_kept_leftovers_keep_the_sandbox_and_their_temporary_directory",
        "sandbox/test_work.py::test_only_the_allowed_ports_are_reached",
    ],
    "sandbox-sockets": [
        "sandbox/test_sockets.py::test_its_own_servers_are_reached_and_anothers_is_not[own]",
        "sandbox/test_sockets.py::test_no_socket_can_send_without_connecting[own]",
        "sandbox/test_sockets.py::test_a_udp_socket_sends_nothing[own]",
        "sandbox/test_sockets.py::test_a_udp_socket_hears_nothing",
        "sandbox/test_sockets.py::test_a_connection_keeps_its_manners[own]",
        "sandbox/test_sockets.py::test_unix_sockets_are_its_own_wherever_they_lie[own]",
        "sandbox/test_sockets.py::test_the_projects_other_runs_and_services_are_reached",
        "sandbox/test_sockets.py::test_signals_reach_its_own_tree_alone[own]",
        "sandbox/test_sockets.py::test_it_holds_where_descriptors_cannot_be_copied",
    ],
    "sandbox-agent": [
        "sandbox/test_ordinary_user.py::test_it_confines_the_same_on_every_kernel[own]",
    ],
    "sandbox-defaults": [
        "sandbox/test_defaults.py::test_nothing_of_the_home_is_read_but_the_project_and_gits_settings",
        "sandbox/test_defaults.py::test_readable_opens_a_path_and_hidden_outranks_it",
        "sandbox/test_defaults.py::test_toolchains_on_the_path_run",
        "sandbox/test_defaults.py::test_only_the_usual_and_the_named_variables_are_inherited",
        "sandbox/test_defaults.py::test_the_shared_caches_are_reached_only_when_asked_for",
        "sandbox/test_defaults.py::test_a_sessions_temporary_directory_lasts_until_it_is_pruned",
    ],
}


@pytest.mark.timeout(2 * MAX_BOOT_S)  # The first also builds the guest.
@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize("machine", MACHINES)
def test_on(machine, group):
    options = "-p pytest_timeout -p no:cacheprovider -q -rsf --tb=short --color=no"
    chosen = shlex.join(f"tests/{name}" for name in GROUPS[group])
    # Loading hypothesis as a plugin would have pytest compile all of it again.
    script = f"PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 {AS_USER} python -m pytest {options} {chosen}"

    said = []
    with Guest(MACHINES[machine], script) as guest:
        for line in guest.lines():
            print(line, flush=True)
            said.append(line)
    assert "The script exited with 0" in said
    assert any(" passed" in line for line in said), "every test skipped itself"
