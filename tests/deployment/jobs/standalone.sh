# Submits job/program.py to a new standalone cluster, and then runs $AFTERWARDS.
set -e

spark-class org.apache.spark.deploy.master.Master --host 127.0.0.1 >master.log 2>&1 &
# The executors have their own HOME, so no token can reach them through a file.
mkdir executor-home
HOME=$PWD/executor-home spark-class org.apache.spark.deploy.worker.Worker --cores 4 --memory 4g \
    --work-dir "$PWD/work" spark://127.0.0.1:7077 >worker.log 2>&1 &
until grep -q 'Successfully registered' worker.log; do sleep 0.5; done
spark-submit --master spark://127.0.0.1:7077 --total-executor-cores 4 --executor-cores 2 \
    --executor-memory 1gb --py-files code.zip --conf spark.pyspark.python="$EXECUTORS/python" \
    --conf spark.pyspark.driver.python="$DRIVER" --conf spark.log.level=WARN job/program.py "$@"
"$DRIVER" "$AFTERWARDS"
