CREATE TABLE measurements (
    driver TEXT, op TEXT, dtypes TEXT, layout TEXT, buckets TEXT, backend TEXT, variant TEXT,
    seconds REAL, estimate REAL, work REAL, rounds INTEGER, rejected INTEGER,
    PRIMARY KEY (driver, backend, op, dtypes, layout, buckets, variant)
) WITHOUT ROWID;
INSERT INTO measurements VALUES
    ('1', 'matmul', 'float32,float32->float32', 'rows,rows', '1x8x8x8', 'cpu/likely', 'plain', 3e-4, 1e-4, 1024, 1, 0),
    ('1', 'matmul', 'float32,float32->float32', 'rows,rows', '1x8x8x8', 'cpu/fast', 'plain', 1e-4, 2e-4, 1024, 1, 0);
