// SPDX-License-Identifier: MIT OR Apache-2.0
/* lmdb FILE BYTES: fills an LMDB database of about that size, and gets random keys in turns. */
#include <lmdb.h>
#include <string.h>

#include "turns.h"

#define VALUE_BYTES 200
#define BYTES_PER_ITEM 230
/* As under a service's own writes, the page cache gets small folios. */
#define ITEMS_PER_COMMIT 256

static MDB_txn *transaction;
static MDB_dbi database;
static size_t items;

static void get(void)
{
	size_t item = random_below(items);
	MDB_val key = { sizeof(item), &item }, value;

	require(!mdb_get(transaction, database, &key, &value));
	require(!memcmp(value.mv_data, &item, sizeof(item)));
}

int main(int argc, char **argv)
{
	MDB_env *environment;

	require(argc == 3);
	items = atol(argv[2]) / BYTES_PER_ITEM;
	require(!mdb_env_create(&environment));
	require(!mdb_env_set_mapsize(environment, atol(argv[2]) * 2));
	require(!mdb_env_open(environment, argv[1], MDB_NOSUBDIR | MDB_NOSYNC, 0600));
	for (size_t item = 0; item < items;) {
		require(!mdb_txn_begin(environment, NULL, 0, &transaction));
		require(!mdb_dbi_open(transaction, NULL, MDB_INTEGERKEY, &database));
		do {
			size_t words[VALUE_BYTES / sizeof(item)] = { item };
			MDB_val key = { sizeof(item), &item }, value = { sizeof(words), words };

			require(!mdb_put(transaction, database, &key, &value, MDB_APPEND));
		} while (++item % ITEMS_PER_COMMIT);
		require(!mdb_txn_commit(transaction));
	}
	require(!mdb_env_sync(environment, 1));
	require(!mdb_txn_begin(environment, NULL, MDB_RDONLY, &transaction));
	take_turns(get);
}
