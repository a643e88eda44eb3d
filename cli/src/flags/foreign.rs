//! kaon's way for each flag of GNU parallel, xargs and sbatch that it doesn't have.

/// Flags, separated by spaces, and what to do in their place.
#[rustfmt::skip]
const WAYS: &[(&str, &str)] = &[
    ("-P --max-procs", "the -P of xargs is -j here"),
    ("--keeporder", "write -k or --keep-order"),
    ("--halt --halt-on-error", "--fail-fast ends the running tasks at the first failure, and --max-failures N lets them finish"),
    ("-a --arg-file", "read inputs from a file with --lines FILE, or with :::: FILE after the command"),
    ("-I -i --replace --er --extensionreplace --bnr --basenamereplace --dnr --dirnamereplace --bner --seqreplace --slotreplace",
        "the placeholders are always {}, {.}, {/}, {//}, {/.}, {#} and {%}; with no input flag, add --lines -"),
    ("-N -L -l --max-args --max-lines --max-replace-args", "-n N gives each task up to N lines, also with --pipe; in place of -N0, --count N repeats a command"),
    ("-X -m --xargs -s --max-chars -x --exit --show-limits", "--batch auto gives each task many lines, within the kernel's limit"),
    ("-d --delimiter --recstart --recend --regexp --rrs --remove-rec-sep",
        "inputs end at line ends, or at NULs with -0; convert others first, as with: tr , '\\0'"),
    ("-C --colsep --header --trim", "--csv FILE reads a table with a header, and {COLUMN} is a placeholder; for --pipe, see --header-lines"),
    ("--skip-first-line", "drop the line with tail -n +2, or read a table with --csv"),
    ("--link --xapply", "for pairs of values, put them in a table, and use --csv"),
    ("--pipepart --pipe-part", "--pipe --lines FILE cuts a file into blocks"),
    ("--spreadstdin --round-robin --round", "--pipe gives each block to a task of its own"),
    ("--block-size", "write --block"),
    ("--cat --fifo", "with --pipe, name /dev/stdin where the command wants a file"),
    ("--tee --shard --bin --group-by", "split the input into files first, and give each to a task with --lines and --send '{}'"),
    ("-r --no-run-if-empty", "drop it: empty lines are skipped, and no input means no task"),
    ("-E -e --eof", "cut the input first, as with: sed '/^END$/,$d'"),
    ("-t -v --verbose", "--dry-run prints each command, and --tag marks each line of output"),
    ("-p --interactive --dryrun --shellquote", "--dry-run prints each command"),
    ("-o --open-tty --tty --tmux --tmuxpane --fg", "tasks have no terminal"),
    ("-q --quote", "drop it: each word of the command is one argument, unless you give --shell"),
    ("-u --ungroup --lb --linebuffer --line-buffered --latest-line --ll", "--line-buffer prints whole lines as they come"),
    ("--group", "drop it: each task's output is printed whole"),
    ("--tagstring --tag-string --ctag --ctagstring --color", "--tag starts each line with its task's input"),
    ("--bar --eta --progress", "drop it: there is a progress bar when stderr is a terminal"),
    ("--results --res --files --output --error", "--stdout 'out/{index}' and --stderr write files, and --json prints each result"),
    ("--resume-failed --retry-failed", "--resume runs every task that --joblog doesn't list as succeeded"),
    ("-S --sshlogin --slf --sshloginfile --ssh --sshdelay --controlmaster -M --filter-hosts --hostgroups --partition --constraint --nodelist",
        "start a `kaon agent` on each host, and choose among them with --on"),
    ("--nonall --onall", "--each-agent runs a task on every agent"),
    ("--transfer --transferfile --tf --basefile --bf", "--send '{}' copies each task's file, and --send FILE one for all"),
    ("--trc", "write --send '{}' --return PATTERN; scratch folders are always deleted"),
    ("--cleanup", "drop it: scratch folders are always deleted"),
    ("--workdir --wd --chdir", "write --cwd"),
    ("--memfree --memsuspend --mem-per-cpu", "--mem SIZE reserves memory for each task"),
    ("--load --noswap --limit --use-cpus-instead-of-cores --cpus-per-task -c", "--cpus N says what each task needs, and -j N how many run at once"),
    ("--nice", "tasks inherit your priority, so write: nice kaon run"),
    ("--termseq --term-seq", "a task gets SIGTERM, and SIGKILL after --kill-grace"),
    ("--shuf", "shuffle the input first, with shuf"),
    ("--filter", "filter the input first, as with grep or awk"),
    ("--plus --rpl --parens", "use --shell, and the shell's own expansions, as in: f={}; echo \"${f%%.*}\""),
    ("--process-slot-var", "write --env 'NAME={%}'"),
    ("--semaphore --sem --id --semaphorename --bg", "`kaon submit` queues a command, and `kaon wait` waits for it"),
    ("--sqlmaster --sqlworker --sqlandworker", "`kaon submit` stores a job on the master, and `kaon results --csv` lists its results"),
    ("--tmpdir --compress", "output that waits is kept in $TMPDIR"),
    ("--record-env --session --export", "tasks inherit your variables, and with --shell-program bash your exported functions"),
    ("--shebang --shebang-wrap --embed", "write a script that calls kaon run"),
    ("--will-cite --citation --gnu --plain --no-notice", "drop it"),
    ("--arg-sep --arg-file-sep", "::: is plain text when there is another input flag, such as --lines"),
    ("--number-of-threads --number-of-cores --number-of-cpus --number-of-sockets", "`nproc` counts this host's, and `kaon agents` lists a cluster's"),
    ("--dependency", "--after JOB waits for a success, and --after-any JOB for any end"),
    ("--time", "write --timeout, such as --timeout 30m"),
    ("--job-name -J", "write --name"),
    ("--wrap", "write --shell, and the script as the command"),
];

/// The flags in those hints that `kaon submit` doesn't have.
const ONLY_FOR_RUN: [&str; 4] = ["--keep-order", "--tag", "--resume", "--joblog"];
const WAY_FOR_SUBMIT: &str =
    "`kaon logs` and `kaon results` print a submitted job's output, and `kaon retry` runs its failures again";

/// What to do in place of a flag, which may have its value attached. `verb` is `run` or `submit`.
pub fn kaons_way(word: &str, verb: &str) -> Option<&'static str> {
    let flag = if word.starts_with("--") { word.split('=').next() } else { word.get(..2) }?;
    let &(_, way) = WAYS.iter().find(|(flags, _)| flags.split(' ').any(|known| known == flag))?;
    Some(if verb == "submit" && ONLY_FOR_RUN.iter().any(|it| way.contains(it)) {
        WAY_FOR_SUBMIT
    } else {
        way
    })
}

/// What to do in place of a value that only parallel takes. `error` starts as in "-j can't be `0`".
pub fn way_for_value(error: &str) -> Option<&'static str> {
    let (flag, rest) = error.split_once(" can't be `")?;
    Some(match (flag, rest.split_once('`')?.0) {
        ("-j" | "--jobs", _) => {
            "without -j, a task runs on each cpu; for more, give a number, or a share such as --cpus 0.5"
        }
        ("-n" | "--batch", "0") => "--count N runs a command N times, with no arguments",
        ("--timeout", value) if value.ends_with('%') => {
            "`kaon trace` and `kaon run --trace` show how long tasks take"
        }
        ("--block", value) if value.starts_with('-') => {
            "for a block on each cpu, divide the input's size by `nproc`"
        }
        _ => return None,
    })
}
