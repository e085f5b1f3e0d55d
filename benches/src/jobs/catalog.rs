//! The jobs, as shell commands. Each runs in a folder of its own, with its size in `$N`.

use std::fmt::Write;

use crate::programs::xz::prose;

pub struct Job {
    pub name: &'static str,
    pub description: &'static str,
    /// `$N` for a job of about so many seconds.
    pub size: fn(seconds: u32) -> u32,
    /// The names and contents of its files, for a given `$N`.
    pub files: fn(size: u32) -> Vec<(&'static str, String)>,
    /// Runs once, untimed.
    pub prepare: &'static str,
    pub run: &'static str,
    /// If not, the rivals that work through libc cannot reach it.
    pub uses_libc: bool,
}

const PLAIN: Job = Job {
    name: "",
    description: "",
    size: |seconds| seconds,
    files: |_| Vec::new(),
    prepare: "",
    run: "",
    uses_libc: true,
};

fn text(bytes: u32) -> Vec<(&'static str, String)> {
    vec![("text", prose(bytes as usize, &mut fastrand::Rng::with_seed(1)))]
}

fn templates(count: u32) -> Vec<(&'static str, String)> {
    let mut source = String::from("#include <map>\n#include <string>\n#include <vector>\n");
    for number in 0..count {
        _ = writeln!(
            source,
            "struct S{number} {{ std::string name; }};\n\
             void add(std::map<int, std::vector<S{number}>> &all) {{ all[1].emplace_back(); }}"
        );
    }
    vec![("source.cc", source)]
}

pub const JOBS: [Job; 10] = [
    Job {
        name: "job:fill",
        description: "fills 2 GiB in order, whatever the length",
        size: |_| 2 << 30,
        files: |_| {
            let header = ("turns.h", include_str!("../../c/turns.h").into());
            vec![header, ("fill.c", include_str!("../../c/fill.c").into())]
        },
        prepare: "cc -O2 -Wall fill.c -o fill",
        run: "exec ./fill $N",
        ..PLAIN
    },
    Job {
        name: "job:xz",
        description: "xz -9 on generated text",
        size: |seconds| seconds * 2_000_000,
        files: text,
        run: "exec xz -9 --threads=1 --stdout text",
        ..PLAIN
    },
    Job {
        name: "job:zstd",
        description: "zstd --ultra -22 on generated text",
        size: |seconds| seconds * 2_000_000,
        files: text,
        run: "exec zstd --ultra -22 --single-thread --stdout text",
        ..PLAIN
    },
    Job {
        name: "job:compiler",
        description: "c++ -O2 on generated uses of the standard containers",
        size: |seconds| seconds * 11,
        files: templates,
        run: "exec c++ -O2 -S -o - source.cc",
        ..PLAIN
    },
    Job {
        name: "job:python",
        description: "Python builds a dictionary, and reads it in a scattered order",
        size: |seconds| seconds * 600_000,
        run: "exec python3 -c \"
words = {str(key): key for key in range($N)}
print(sum(words[str(step * 7919 % $N)] for step in range(2 * $N)))\"",
        ..PLAIN
    },
    Job {
        name: "job:go",
        description: "Go builds a map, and updates it at random",
        size: |seconds| seconds * 800_000,
        files: |_| vec![("index.go", include_str!("../../go/index.go").into())],
        prepare: "GOCACHE=$PWD/cache go build index.go",
        run: "exec ./index $N",
        uses_libc: false,
    },
    Job {
        name: "job:jvm",
        description: "a JVM builds a HashMap, and updates it at random",
        size: |seconds| seconds * 1_000_000,
        files: |_| vec![("Index.java", include_str!("../../java/Index.java").into())],
        prepare: "javac Index.java",
        run: "exec java -Xmx$((N / 5000 + 256))m Index $N",
        ..PLAIN
    },
    Job {
        name: "job:redis",
        description: "Redis starts, stores keys, reads them at random, and stops",
        size: |seconds| seconds * 200_000,
        // The server must be the command, as the daemon leaves a Redis alone that nobody has named.
        run: "(
                until redis-cli -s socket ping; do kill -0 $$; sleep 0.01; done
                redis-benchmark -s socket -q -t set,get -P 64 -d 256 -r $N -n $((N * 2)) || kill -9 $$
                redis-cli -s socket shutdown nosave
            ) &
            exec redis-server --port 0 --unixsocket socket --save '' --disable-thp no",
        ..PLAIN
    },
    Job {
        name: "job:rocksdb",
        description: "RocksDB fills a memtable, and reads it at random",
        size: |seconds| seconds * 150_000,
        run: "exec db_bench --db=store --benchmarks=fillrandom,readrandom --num=$N --seed=1 \
              --write_buffer_size=$((N * 200)) --disable_wal",
        ..PLAIN
    },
    Job {
        name: "job:postgres",
        description: "PostgreSQL in single-user mode does a hash join in memory",
        size: |seconds| seconds * 1_150_000,
        files: |size| {
            let series = format!("generate_series(1, {size}::bigint)");
            let join = format!("{series} a JOIN {series} b ON a = b * 7919 % {size}");
            vec![("query", format!("SET enable_mergejoin = off; SELECT count(*) FROM {join}\n"))]
        },
        prepare: "ln -s \"$(ls -d /usr/lib/postgresql/*/bin | tail -n 1)\" bin
            install -d -o postgres data
            setpriv --reuid postgres bin/initdb --no-sync data",
        run: "exec setpriv --reuid postgres bin/postgres --single -D data \
              -c work_mem=8GB -c exit_on_error=on postgres <query",
        ..PLAIN
    },
];
